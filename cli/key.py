"""warmgate key"""

import argparse
import json
import secrets
import time

from ..routing.protocol.secrets import key_hash


def run(args: argparse.Namespace) -> None:
    key = f"sk-{secrets.token_hex(24)}"
    name = args.name or f"{time.strftime('%Y-%m-%d', time.gmtime())}-{secrets.token_hex(2)}"
    expires = f", expires: {args.expires}" if args.expires else ""
    print(f'{key}\nkeys: [{{name: {json.dumps(name)}, hash: "{key_hash(key)}"{expires}}}]')
