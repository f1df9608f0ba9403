"""Settings: their types, and how conf files and KEY=VALUE overrides become them."""
