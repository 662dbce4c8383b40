"""All text and files that present results: the verdict, advice, HTML, CSV, JSON, Markdown and JUnit XML."""
