"""The declaration of an operator: what it is, and which inputs it takes."""
