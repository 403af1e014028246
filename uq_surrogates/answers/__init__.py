"""The answers: each is a function of a `Surface`, and returns a `Result` with an interval and a goal for more runs."""
