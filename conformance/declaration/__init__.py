"""What an operator is, and which inputs it takes."""
