"""Training settings, kept in TOML files."""
