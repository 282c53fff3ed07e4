"""Special tokens in a reply."""

from serving import HI, served
from support import TEMPLATE, build_parrot, edit_gguf, edit_json, llamapy_command

import llamapy


def test_a_fine_tune_s_own_tokens_show_and_those_of_the_frame_on_request(tmp_path):
    script = ["<|turn|>", "It is ", "<|spam|>", "<pad>"]
    template, special = "<|turn|>" + TEMPLATE, ["<|turn|>", "<|spam|>", "<pad>"]
    folder = build_parrot(tmp_path / "m", script, template, special)
    edit_json(folder / "tokenizer_config.json", pad_token="<pad>")
    llamapy.export(folder, tmp_path / "m.gguf")
    for flags, options, text in (
        ([], {}, "It is <|spam|>"),
        (["--special"], {"skip_special_tokens": False}, "".join(script)),
    ):
        for model in map(llamapy.load, [folder, tmp_path / "m.gguf"]):
            assert model.chat(HI, **options).text == model.generate("a", **options).text == text
        assert llamapy_command(folder, "-i", "a", "--no-echo", *flags).stdout.decode() == text + "\n"
        with served(model) as server:
            (choice,) = server.ask("/v1/completions", {"prompt": "a", "logprobs": 0} | options)[1]["choices"]
        assert (choice["text"], choice["logprobs"]["text_offset"][-1]) == (
            text,
            len("a" + text.removesuffix("<pad>")),
        )


def test_suppressed_tokens_are_never_generated(tmp_path):
    folder = build_parrot(tmp_path / "m", ["<|image|>"], special=["<|image|>"])
    image = llamapy.load(folder).generate("a", 1, temperature=0).tokens
    edit_json(folder / "generation_config.json", suppress_tokens=[*image, 10**6])
    llamapy.export(folder, tmp_path / "ours.gguf")
    theirs = edit_gguf(tmp_path / "ours.gguf", tmp_path / "theirs.gguf", {"llamapy.metadata": None})
    for source in folder, theirs:
        assert image[0] not in llamapy.load(source).generate("a", 9, temperature=0, ignore_eos=True).tokens
