"""What users and built-ins register by decorator, and how it is called."""
