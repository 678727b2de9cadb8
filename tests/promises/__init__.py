"""The promises, under generated programs, random histories and real kills."""
