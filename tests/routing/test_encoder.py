import logging
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from agent_reach import Tool
from agent_reach.routing.encoders.download import prepared_model
from agent_reach.routing.encoders.local import load_local
from tests.helpers import SHOP, names, output_of, run_python, start_python
from tests.model_server import Server

SMALL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def small_model():
    return Path(snapshot_download(SMALL, allow_patterns=["*.json", "model.safetensors"]))


def encoded_texts(caplog):
    return [text for record in caplog.records if getattr(record, "event", "") == "encoding" for text in record.texts]


def test_the_converted_model_agrees_with_an_independent_export(small_model, cache_dir):
    ours = load_local(prepared_model(str(small_model), cache_dir)).encode_request("Where is my parcel today?")
    ids = np.array([[101, *ours.ids, 102]], np.int64)
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    theirs = session.run(None, inputs)[0][0].mean(axis=0)
    assert ours.pooled @ theirs / np.linalg.norm(theirs) > 0.99


def test_a_text_has_the_same_vectors_alone_and_in_a_batch(encoder):
    model = load_local(encoder)
    alone, batched = model.encode_tools(["short"])[0], model.encode_tools(["a much longer text " * 9, "short"])[1]
    assert alone.pooled @ batched.pooled > 0.995


def test_only_new_texts_are_encoded(make, encoder, caplog):
    make(SHOP).search("anything")
    with caplog.at_level(logging.DEBUG, "agent_reach"):
        reach = make(SHOP)
        reach.search("anything")
        assert encoded_texts(caplog) == []
        reach.add(Tool("knit", "Knits a scarf."))
        reach.search("anything")
    assert encoded_texts(caplog) == ["knit: Knits a scarf."]


def test_processes_that_fill_one_cache_together_agree(small_model, tmp_path):
    code = """
        import sys
        from agent_reach import Reach, ReachConfig
        config = ReachConfig(encoder=sys.argv[1], cache_dir="fresh")
        print(Reach(config, [sys.argv[2]]).search("is my voucher expired", k=3))
    """
    (output,) = set(map(output_of, [start_python(code, small_model, SHOP) for _ in range(2)]))
    assert output.startswith("[Match(name='check_coupon'")
    assert len([path for path in (tmp_path / "fresh" / "models").iterdir() if path.is_dir()]) == 1


def test_a_damaged_vector_cache_only_costs_time(make, small_model, caplog):
    Path("cache").mkdir()
    Path("cache/vectors-1.db").write_bytes(b"garbage" * 1000)
    assert make(SHOP, encoder=small_model, cache_dir="cache").search("is my voucher expired")[0].name == "check_coupon"
    assert caplog.text.count("Delete it") == 1


def test_a_forked_process_can_route(encoder):
    code = """
        import os, sys
        from agent_reach import Reach
        reach = Reach(tools=[sys.argv[1]])
        reach.search("before the fork")
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        print(reach.search("杭州天气")[0].name, reach.call("check_coupon", {"code": "WELCOME10"}).status, flush=True)
        os._exit(0)
    """
    assert run_python(code, SHOP) == "get_weather ok"


def test_without_the_model_it_warns_once_and_fills_the_budget_by_keywords(make, closing, monkeypatch, caplog):
    asked = []
    monkeypatch.setenv("HF_ENDPOINT", closing(Server(lambda path, _: asked.append(path) or (404, {}))).url)
    reach = make(SHOP, encoder="nobody/no-such-model")
    assert reach.route("coupon code").tools[0].name == "check_coupon"
    assert "internal_stock_api" in names(reach.route("仓库里有现货吗").tools)
    assert any("no-such-model" in path for path in asked)
    (warning,) = [record.getMessage() for record in caplog.records if record.name.startswith("agent_reach")]
    assert "HF_ENDPOINT" in warning


@pytest.mark.parametrize(("folder", "complaint"), [("./absent", "no such folder"), (".", "no model.safetensors")])
def test_a_folder_that_holds_no_model_is_explained(make, caplog, folder, complaint):
    make(SHOP, encoder=folder).search("coupon")
    assert complaint in caplog.text
