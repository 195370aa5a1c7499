"""A Foreshore function in Python. From this folder, with a node running:

    python3 -m venv .venv && .venv/bin/pip install -r requirements.txt
    .venv/bin/componentize-py -d ../../wit/0.1 -w function-plugin \\
        componentize --stub-wasi app -o stock.wasm
    foreshore plugin deploy stock stock.wasm --read stock --write stock
    foreshore call stock sell '{"sku":"tea","count":2}'

componentize-py generates `wit_world` from the contract. For an editor or mypy, write it to a
folder by putting `bindings DIR` in place of `componentize ...`.
"""

# A plugin has no files, so only what is imported here, as it is built, can be used.
import json

from componentize_py_types import Err
from wit_world import exports
from wit_world.imports import transaction


def sell(sku: str, count: int) -> int:
    """Takes `count` of a product out of stock, and returns how many are left."""
    if type(count) is not int or count < 1:
        raise ValueError("count must be a whole number above 0")
    item = transaction.get("stock", sku, b"")
    if item is None:
        raise ValueError("no such product")
    held: int = json.loads(item.value)
    if count > held:
        raise ValueError(f"only {held} left")
    left = held - count
    transaction.put(
        transaction.NewItem(
            ns="stock",
            id=sku,
            key=b"",
            value=json.dumps(left).encode(),
            vector=None,
            timestamp=None,
            expiry=transaction.Expiry_Inherit(),
        )
    )
    return left


FUNCTIONS = {"sell": sell}


class Functions(exports.Functions):
    def names(self) -> list[str]:
        return list(FUNCTIONS)

    def check_config(self) -> None:
        """Raising `Err` here would refuse the deploy."""

    def call(self, name: str, argument: str) -> str:
        try:
            return json.dumps(FUNCTIONS[name](**json.loads(argument)))
        except Exception as error:
            # Any other exception would trap, and the caller would never see its message.
            raise Err(str(error)) from error
