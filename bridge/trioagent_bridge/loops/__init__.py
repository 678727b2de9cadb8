"""These modules choose, start and shut down the asyncio loop on which bridged code runs."""
