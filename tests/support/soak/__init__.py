"""Real workers under real signals, and an outside ledger that judges them."""
