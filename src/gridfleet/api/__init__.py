"""The Python interface. Like `cli/`, it only reads arguments and presents results."""
