"""What an endpoint takes: settings, presets, and what its refusals teach."""
