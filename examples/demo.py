"""Fine-tune SmolLM2-135M on Python's own reference text with two sharded ranks, then use it in plain transformers.

    python examples/demo.py [--steps N] [--out DIR]

Stop it whenever you like: the next run resumes. Delete the folder to start afresh.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

MODEL = "HuggingFaceTB/SmolLM2-135M"
HELD_OUT_TOPICS = ("assert", "bitwise", "break", "del", "global", "lambda", "raise", "while")
PROMPT = 'In Python, the "with" statement'


def write_data(folder: Path) -> tuple[Path, Path]:
    held_out = [topics[name] for name in HELD_OUT_TOPICS]
    # Topics quote each other at length. A paragraph that is held out must not come back in through another one.
    seen = {paragraph.strip() for text in held_out for paragraph in text.split("\n\n")}
    training = []
    for text in topics.values():
        paragraphs = [paragraph for paragraph in text.split("\n\n") if paragraph.strip() not in seen]
        seen.update(paragraph.strip() for paragraph in paragraphs)
        training.append("\n\n".join(paragraphs))
    folder.mkdir(parents=True, exist_ok=True)
    paths = folder / "train.jsonl", folder / "held-out.jsonl"
    for path, texts in zip(paths, (training, held_out), strict=True):
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")
    return paths


def generate(folder: Path) -> str:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=60, repetition_penalty=1.1, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("runs/demo"))
    arguments = parser.parse_args()

    data, held_out = write_data(arguments.out / "data")
    flags = {
        "--model": MODEL,
        "--data": data,
        "--eval-data": held_out,
        "--out": arguments.out,
        "-n": 2,
        "--steps": arguments.steps,
        "--batch-size": 4,
        "--seq-len": 128,
        "--lr": 1e-4,
        "--warmup-steps": 5,
        "--seed": 1,
    }
    command = ["shardwise", "train", *(str(word) for flag in flags.items() for word in flag)]
    print("$", shlex.join(command), flush=True)
    with subprocess.Popen([sys.executable, "-m", *command]) as job:
        try:
            job.wait()
        except KeyboardInterrupt:  # The job got Ctrl-C too, and is saving.
            job.wait()
    if job.returncode:
        sys.exit(job.returncode)

    losses = [json.loads(line)["loss"] for line in (arguments.out / "eval.jsonl").read_text().splitlines()]
    print(f"\nHeld-out loss: {losses[0]:.3f} before, {losses[-1]:.3f} after. Plot: {arguments.out / 'training.png'}")
    print(f"\n{arguments.out / 'model'}, loaded in plain transformers, writes:\n", flush=True)
    print(generate(arguments.out / "model"))


if __name__ == "__main__":
    main()
