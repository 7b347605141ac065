"""Adapters make a kernel outside autograd into a torch function, which is checked like any."""
