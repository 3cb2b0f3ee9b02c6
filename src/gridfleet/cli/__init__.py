"""The command line. Commands parse and print; the work is done in the layers below."""
