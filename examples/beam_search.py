"""Translates with a beam search, and shows the hypotheses that it kept. Pass your own sentences as arguments."""

import sys
import time

import godwit

MODEL = "google-t5/t5-small"
SENTENCES = ["The bird flies across the ocean without landing.", "When does the night train to Vienna leave?"]


def main() -> None:
    with godwit.load(MODEL) as model:
        print(f"{MODEL}, {model.dtype} on {model.device}")
        for sentence in sys.argv[1:] or SENTENCES:
            start = time.perf_counter()
            [hypotheses] = model.generate(
                [f"translate English to German: {sentence}"], num_beams=4, num_return_sequences=3, max_new_tokens=60
            )
            print(f"\n{sentence}  ({1000 * (time.perf_counter() - start):.0f} ms)")
            for hypothesis in hypotheses:
                print(f"  {hypothesis.score:.2f}  {hypothesis.text}")


if __name__ == "__main__":
    try:
        main()
    except godwit.Error as error:
        sys.exit(str(error))
