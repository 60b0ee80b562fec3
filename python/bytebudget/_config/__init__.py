"""Settings: their names, the settings file and the presets."""
