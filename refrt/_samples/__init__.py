"""The model that comes with refrt, so that a command has something to show without any file."""
