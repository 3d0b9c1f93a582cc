"""What a checkpoint says of itself, in each of the forms that one comes in."""
