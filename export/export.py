"""Convert a Hugging Face model to a llamapy `.bin`, with the arguments of llama2.c's script of this name:

    python export/export.py OUTPUT --hf FOLDER_OR_HUB_ID [--dtype q8_0] [--force]

The work is that of `llamapy export`, whose other options it passes on.
"""

import argparse
import sys

from llamapy.cli import main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output")
    parser.add_argument("--hf", required=True, metavar="FOLDER_OR_HUB_ID")
    options, others = parser.parse_known_args()
    sys.exit(main(["export", options.hf, options.output, *others]))
