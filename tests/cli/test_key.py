"""From `warmgate key` to a request that is let in, with no restart."""

import hashlib
import signal

from tests.support.gateways import chat
from tests.support.processes import http, warmgate
from tests.support.tenants import entry
from tests.support.waiting import wait_for


def test_a_new_key_works_once_its_line_is_in_the_file_and_a_mistake_changes_nothing(launch):
    key, line = warmgate("key", "--name", "a: b", "--expires", "2099-01-31").stdout.splitlines()
    digest = f"sha256:{hashlib.sha256(key.encode()).hexdigest()}"
    assert line == f'keys: [{{name: "a: b", hash: "{digest}", expires: 2099-01-31}}]'
    file = launch.file(tenants=[entry("a")])
    proxy = launch.proxy([launch.sim().url], "-c", file)

    def statuses():
        url = f"{proxy.url}/v1/chat/completions"
        return [http(url, chat(max_tokens=1), one)[0] for one in (None, "sk-a", key)]

    assert statuses() == [401, 200, 401]
    file.write_text(text := f"tenants:\n  - name: b\n    {line}\n")
    proxy.process.send_signal(signal.SIGHUP)
    wait_for(lambda: statuses() == [401, 401, 200])
    file.write_text(f"{text}  - name: a\n    keys: [sk-a]\n")
    proxy.process.send_signal(signal.SIGHUP)
    proxy.wait_for_output("warmgate.yaml:5: tenants[1].keys[0]")
    assert statuses() == [401, 401, 200] and "sk-a" not in proxy.output
