"""The rigs that tests are built on. No test lives here."""
