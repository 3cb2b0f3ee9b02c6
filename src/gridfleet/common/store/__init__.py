"""The SQLite store: its file, its connections and its transactions."""
