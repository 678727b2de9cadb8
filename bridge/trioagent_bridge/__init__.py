"""The home of all that touches asyncio. It exports nothing yet."""
