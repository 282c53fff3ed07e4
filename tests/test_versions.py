"""What differs between the versions of Python."""

import json
import sys

import pytest
from support import with_template

import llamapy
from llamapy.cli import main
from llamapy.system.nesting import MAX_NESTING, TooDeep, parse_json


@pytest.mark.parametrize(("version", "remedy"), [((3, 14), "] extra; in"), ((3, 15), "needs Python 3.14")])
def test_a_missing_library_says_what_it_needs(tmp_path, tiny, monkeypatch, capsys, version, remedy):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("llamapy.errors.sys", type("sys", (), {"version_info": version}))
    (tmp_path / "in").write_text('{"prompt": "a"}')
    batch = ["batch", tiny, "-f", tmp_path / "in", "-o", tmp_path / "out", "--ray", "auto"]
    for extra, arguments in ("cuda", ["run", tiny, "--device", "cuda"]), ("ray", batch):
        assert main(list(map(str, arguments))) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert remedy in line and f"pip install '.[{extra}]'" in line


def nested(depth):
    return "[" * depth + "]" * depth


def test_the_nesting_limit_does_not_depend_on_the_stack():
    assert parse_json(nested(MAX_NESTING)) == json.loads(nested(MAX_NESTING))
    for depth in MAX_NESTING + 1, 5000, 10**6:
        with pytest.raises(TooDeep):
            parse_json(nested(depth))


def test_whatever_is_nested_too_deeply_is_refused(tmp_path, tiny, tiny_chat):
    model, endless = llamapy.load(tiny_chat), []
    endless += [endless, endless]
    for deep in json.loads(nested(3000)), endless:
        messages = [{"role": "user", "content": "a", "more": deep}]
        with pytest.raises(llamapy.Error, match="nested too deeply"):
            model.chat(messages)
        with pytest.raises(llamapy.Error, match="nested too deeply"):
            model.save_session(tmp_path / "s", "a", messages)
        with pytest.raises(llamapy.Error, match="nested too deeply"):
            model.generate("a", json_schema={"const": deep})
    folder = with_template(tmp_path, tiny, "")
    (folder / "generation_config.json").write_text(f'{{"a": {nested(3000)}}}')
    with pytest.raises(llamapy.Error, match=r"generation_config\.json.*nested too deeply"):
        llamapy.load(folder)
