"""The tool protocol, tools made from functions, and what a tool is given."""
