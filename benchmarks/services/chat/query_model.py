"""`query_model.py URL MODEL PROMPT FILE...` prints the model's response to each PNG file, using OpenAI's client."""

import base64
import sys
from pathlib import Path

from openai import OpenAI

url, model, prompt, *files = sys.argv[1:]
client = OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
for file in files:
    image = {"url": "data:image/png;base64," + base64.b64encode(Path(file).read_bytes()).decode()}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": prompt}]
    response = client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": content}], temperature=0
    )
    print(" ".join(response.choices[0].message.content.split()))
