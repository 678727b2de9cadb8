"""The shop's orders. `order_server.py` offers them over MCP."""

from typing import Any

ORDERS = {
    "A-17": {"item": "kettle", "cents": 4900, "status": "delivered"},
    "B-20": {"item": "descaler", "cents": 600, "status": "shipped"},
}


def find_order(number: str) -> dict[str, Any]:
    """Look up an order by its number."""
    if number not in ORDERS:
        raise LookupError(f"there is no order {number}")
    return {"number": number, **ORDERS[number]}
