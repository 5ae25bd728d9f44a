"""What a finished model needs the full package for: hooks, migrations and packaging."""
