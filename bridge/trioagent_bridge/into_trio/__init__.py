"""These modules let asyncio code use a runner, whose work is done by Trio tasks."""
