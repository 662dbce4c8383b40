"""A standard Gradio app. `gradio_app.py PORT` serves it; `gradio_app.py PORT FILE...` queries it with its client."""

import loopback  # noqa: F401 - it must be imported before any library

# isort: split
import sys


def serve_app(port: int) -> None:
    import gradio
    from classifier import append_to_log, classify_image

    def predict(image, label_count):
        append_to_log("images")
        return dict(list(classify_image(image).items())[:label_count])

    inputs = [gradio.Image(type="pil"), gradio.Slider(1, 5, value=3, step=1)]
    app = gradio.Interface(predict, inputs, gradio.Label(), analytics_enabled=False)
    app.launch(server_name="127.0.0.1", server_port=port, share=False, ssr_mode=False, quiet=True)


def query_app(port: int, files: list[str]) -> None:
    from gradio_client import Client, handle_file

    client = Client(f"http://127.0.0.1:{port}", verbose=False, analytics_enabled=False)
    for file in files:
        print(client.predict(handle_file(file), api_name="/predict")["label"])


if __name__ == "__main__":
    if sys.argv[2:]:
        query_app(int(sys.argv[1]), sys.argv[2:])
    else:
        serve_app(int(sys.argv[1]))
