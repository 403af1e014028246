"""What every model and every answer rests on: tables, laws, runs, transforms and the model's interface."""
