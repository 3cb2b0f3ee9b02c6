"""Per entity, the operations and rules that daemons and commands share."""
