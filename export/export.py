"""Convert a model, with the arguments of llama2.c's script of this name.

    python export/export.py OUTPUT --checkpoint out/ckpt.pt
    python export/export.py OUTPUT --meta-llama llama-2-7b --version 2
    python export/export.py OUTPUT --hf HuggingFaceTB/SmolLM2-135M-Instruct --dtype q8_0

The work is that of `llamapy export`, whose other options it passes on.
"""

import argparse
import sys

from llamapy.cli import main
from llamapy.cli.arguments import Parser

FORMATS = {-1: "hf", 0: "llama2c-v0", 1: "llama2c-v1", 2: "llama2c-v2"}

if __name__ == "__main__":
    parser = Parser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--checkpoint", dest="source", metavar="FILE", help="llama2.c's .pt")
    source.add_argument("--meta-llama", dest="source", metavar="FOLDER", help="params.json and .pth shards")
    source.add_argument("--hf", dest="source", metavar="FOLDER", help="or a hub id")
    parser.add_argument(
        "--version",
        type=int,
        choices=FORMATS,
        help="llama2.c's, or -1 for Hugging Face; default: llamapy's .bin",
    )
    parser.add_argument(
        "--dtype", help="f32 (or fp32), f16 (or fp16), bf16, q8_0, q4_k_m and so on; default: as stored"
    )
    options, others = parser.parse_known_args()
    if options.version is not None:
        others += ["--format", FORMATS[options.version]]
    if options.dtype and (options.version, options.dtype) != (
        2,
        "fp32",
    ):  # llama2.c's default, for any version
        others += ["--dtype", options.dtype.replace("fp", "f")]
    sys.exit(main(["export", *others, "--", options.source, options.output]))
