import msgspec

from tests.support.waiting import wait_for
from warmgate.engine.config.spec import ModelSpec
from warmgate.engine.node.node_actor import NodeActor


def test_a_failed_download_is_tried_again_and_a_finished_one_stays_finished(tmp_path):
    node, spec = (
        NodeActor(),
        msgspec.json.encode(ModelSpec(name="m", source=str(tmp_path))).decode(),
    )

    def outcome():
        return wait_for(lambda: (found := node.download(spec, 1)) is not None and [found])[0]

    assert "no readable config.json" in outcome()
    (tmp_path / "config.json").write_text("{}")
    assert outcome() == ""
    assert node.download(spec, 1) == ""
