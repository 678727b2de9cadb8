"""These modules let Trio code call asyncio functions, enter their blocks and read their streams."""
