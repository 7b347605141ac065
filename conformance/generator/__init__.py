"""The generator, which turns a recipe into a call and then into tensors."""
