"""Finds sentences by their meaning. Pass your own questions as arguments."""

import sys
import time

import godwit

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The godwit flies 11,000 km across the Pacific without landing.",
    "Emperor penguins huddle together through the Antarctic winter.",
    "Octopuses can change colour to match the sea floor.",
    "Bees tell each other where flowers are by dancing.",
    "Let the dough rise overnight in the fridge for a better loaf.",
    "A pinch of salt takes the bitterness out of coffee.",
    "Rice cooks best in a covered pan over a low flame.",
    "A cache keeps recently used data close to the processor.",
    "Most of a slow program's time goes to a few lines, so profile it first.",
    "A backup that has never been restored may not work.",
    "The Moon's gravity raises the ocean twice a day.",
    "Air scatters blue light more than red.",
    "The night train to Vienna leaves from platform nine.",
    "Passports must be valid for six months after arrival.",
    "Central banks raise interest rates to slow inflation.",
    "A violin has four strings, tuned in fifths.",
]
QUESTIONS = ["Which bird flies the farthest?", "How do I make my code faster?", "What causes tides?"]


def milliseconds_since(start: float) -> str:
    return f"{1000 * (time.perf_counter() - start):.1f} ms"


def main() -> None:
    with godwit.load(MODEL) as model:
        print(f"{MODEL}, {model.dtype} on {model.device}")
        start = time.perf_counter()
        vectors = model.embed(SENTENCES)
        print(f"Embedded {len(SENTENCES)} sentences in {milliseconds_since(start)}.")

        for question in sys.argv[1:] or QUESTIONS:
            start = time.perf_counter()
            similarities = vectors @ model.embed([question])[0]  # cosines: this model's vectors have length 1
            print(f"\n{question}  ({milliseconds_since(start)})")
            for index in similarities.argsort()[::-1][:2]:
                print(f"  {similarities[index]:.2f}  {SENTENCES[index]}")


if __name__ == "__main__":
    try:
        main()
    except godwit.Error as error:
        sys.exit(str(error))
