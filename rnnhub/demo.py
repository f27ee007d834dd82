"""A demonstration of the bundled models: `python -m rnnhub.demo`."""

import textwrap
import time

import rnnhub

TEXTS = {
    "ner-en": [
        "Angela Merkel visited Paris.",
        "The European Space Agency launched Rosetta from French Guiana in 2004.",
        "Serena Williams beat Maria Sharapova at the Australian Open in Melbourne.",
    ],
    "sentiment-en": [
        "A warm, funny and moving film.",
        "Two hours of my life that I will never get back.",
        "The plot is thin, but the acting is wonderful.",
    ],
}


def main() -> None:
    for entry in rnnhub.list_models():
        print(f"\n{entry.name} ({entry.size / 1e6:.1f} MB): {entry.about.summary}", flush=True)
        if entry.name not in TEXTS and not entry.about.example:  # no recording is bundled
            print(f"  Try it on a file: rnnhub predict {entry.name} FILE")
            continue
        model = rnnhub.pipeline(entry.name)
        texts = TEXTS.get(entry.name, [entry.about.example])
        model(texts)  # the first call compiles the kernels, or reads them from the cache
        for text in texts:
            start = time.perf_counter()
            (result,) = model([text])
            milliseconds = 1e3 * (time.perf_counter() - start)
            cells = (textwrap.shorten(str(cell), 200) for cell in model.format_columns(result).values())
            print(f"  {text}\n    ->", *cells, f"({milliseconds:.1f} ms)")


if __name__ == "__main__":
    main()
