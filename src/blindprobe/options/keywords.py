"""The options as keywords, for editors and type checkers. Written by tests/support/write_keywords.py."""

import os
from collections.abc import Iterable
from typing import Literal, TypedDict

type Text = str | float | os.PathLike[str] | Iterable[object]  # several values are joined


class ReplayKeywords(TypedDict, total=False):
    refusal: Text | None
    """A label or an HTTP status that means that the model abstains or refuses the image. Repeatable."""
    scores: Literal["logits", "probabilities", "bytes", "percentages", "raw", "labels"] | None
    """The type of the scores in a response. Default: inferred from the responses."""
    weights: str | os.PathLike[str] | None
    """A checkpoint to load into torchvision:NAME or timm:NAME, with its own class count."""
    transform_input: Literal["on", "off"] | None
    """For --weights of torchvision's Inception or GoogLeNet: on if fine-tuned, off if trained from scratch. Python
    keywords: weights="""
    classes: Text | None
    """The class names, in the model's output order: a file, a directory of class directories, or cat,dog,..."""
    mean: Text | None
    """The normalisation mean of each channel, as in training, such as 0.485,0.456,0.406."""
    std: Text | None
    """The normalisation standard deviation of each channel."""
    input_range: Text | None
    """The range of pixel values before normalisation, such as 0,1 or 0,255 or -1,1."""
    layout: Literal["nchw", "nhwc"] | None
    """The order of the model's input axes."""
    bgr: bool | None
    """The model's channel order is BGR. Pass --mean and --std in that order too. Python keywords: mean=, std="""
    channels: Literal[1, 3] | None
    """1 for a greyscale model that does not declare its channel count."""
    preprocess: Literal["published", "none"] | None
    """published applies the model's published resize and crop; none resizes directly to its input size."""
    size: Text | None
    """The input size, as 224 or HEIGHTxWIDTH."""
    resize: Text | None
    """Resize to this short side, or to HEIGHTxWIDTH, and then crop the centre to the input size."""
    interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] | None
    """The interpolation method for resizing. Default: the model's published method, or bilinear."""
    workers: int | None
    """The maximum number of concurrent calls of a local model. Default: one per core, but one for a callable."""
    batch_size: int | None
    """The maximum number of images per call of the model or service."""
    device: Text | None
    """The device for local models and surrogates, such as cpu or cuda:1. Default: cuda if it is available."""
    from_curl: Text | None
    """The service's example curl command, or a file with it. It is parsed, never executed. TARGET may be omitted."""
    remote: bool | None
    """TARGET is a function that calls a paid service. Enables concurrency, retries, the journal and cost consent."""
    concurrency: int | None
    """The maximum number of concurrent requests. Default: enough for 16 images."""
    rate: float | None
    """The maximum number of requests per second. Default: unlimited until the service throttles."""
    timeout: float | None
    """The timeout of one request in seconds, up to the last byte of its response. Default: 30."""
    header: Text | None
    """A header, as 'Name: value'. ${NAME} is read from the environment. Repeatable."""
    form: Text | None
    """A multipart field, as curl's -F: NAME=@image for the image, NAME=VALUE for others. Repeatable."""
    body: Text | None
    """The JSON or URL-encoded request body, with the placeholder <base64> for the image."""
    method: Literal["POST", "PUT", "PATCH"] | None
    """The HTTP method. Default: POST."""
    setting_variable: Text | None
    """An environment variable with a setting, not a credential: it must not change on resume. Repeatable."""
    token_url: Text | None
    """The OAuth endpoint that exchanges client credentials for a token. The token is renewed when it expires."""
    client_id: Text | None
    """The OAuth client's id."""
    client_secret: Text | None
    """The OAuth client's secret, preferably as '${NAME}'."""
    token_field: Text | None
    """A field of the request for a token, such as scope=classify or audience=URL. Repeatable."""
    poll_url: Text | None
    """The URL of a job's result, such as /jobs/{id}, with a JMESPath in braces. Default: the link in the response."""
    poll_until: Text | None
    """A JMESPath that is true for a finished job, such as "state == 'DONE'". Default: common status values."""
    api_name: Text | None
    """The endpoint of a Gradio app, if several endpoints classify images."""
    labels_path: Text | None
    """A JMESPath to the labels in a response, such as predictions[].name."""
    scores_path: Text | None
    """A JMESPath to the scores in a response, such as predictions[].confidence."""
    full_score: float | None
    """The score that corresponds to a probability of 1: 100 for a service that returns percentages."""
    max_labels: int | None
    """The number of labels to request from Cloud Vision, Rekognition or a Hugging Face endpoint."""
    min_confidence: float | None
    """The minimum confidence to request from Rekognition, from 0 to 1."""
    model: Text | None
    """The name of a chat or moderation model on its server."""
    model_arn: Text | None
    """The ARN of a Rekognition Custom Labels model version."""
    region: Text | None
    """The AWS region. Default: the region in the model's ARN, or in your AWS configuration."""
    input_name: Text | None
    """The name of the image input tensor, if a model server does not declare exactly one."""
    output_name: Text | None
    """The name of the score output tensor, if a model server returns several."""
    prompt: Text | None
    """For a CLIP or SigLIP model, the text of a class, with {} for its name. Default: This is a photo of {}.
    For a chat model, the question."""
    max_queries: int | None
    """The maximum number of images that the entire run may send, including clean queries and verification."""
    price: float | None
    """The service's price per 1,000 images."""
    currency: Text | None
    """The currency of --price, such as USD. It is shown with each cost. Python keywords: price="""
    max_cost: float | None
    """The maximum cost of the entire run. Requires --price. Python keywords: price="""
    yes: bool | None
    """Accept the worst-case query count and cost without a prompt."""
    fail_above: float | None
    """Exit with 1 if the attack success rate is above this fraction, from 0 to 1."""
    min_robust_accuracy: float | None
    """Exit with 1 if the robust accuracy is below this fraction, from 0 to 1."""


class AuditKeywords(ReplayKeywords, total=False):
    attack: object
    """NAME[:key=value,...] or py:FILE:NAME. Repeatable; `blindprobe attacks` lists them."""
    goal: Text | None
    """untargeted, targeted, evict:K, below:S or unflag. Default: untargeted, but evict:1 for a multi-label
    service."""
    threshold: Text | None
    """For a multi-label model or a content filter: the decision threshold of the scores, as T or NAME=T,..."""
    target: Text | None
    """The target class, for a targeted run without a target column. Separate alternatives as a|b."""
    starts: str | os.PathLike[str] | None
    """Initial images of the target classes, where there is no start column; or positive controls of another class."""
    access: Text | None
    """Restrict each response to scores, top-K, label (hard-label) or labels-K. Default: the complete response."""
    min_score: float | None
    """Hide the labels whose score is below this value."""
    norm: Text | None
    """The norm of the perturbation: linf or l2."""
    eps: Text | None
    """Epsilon, the perturbation bound for pixels in [0, 1]; or min to minimise it. Default: 8/255, and 5 for l2."""
    budget: int | None
    """The query budget per image and attack. It may be increased when a run resumes."""
    pixels: Text | None
    """The pixel format of the queries: 8bit, float or jpeg:Q."""
    surrogates: object
    """Surrogate models for auto: default, imagenet, none, or a list of timm names, hf:NAME and py:FILE:NAME."""
    ceiling: Literal["on", "off"] | None
    """After the default attack on a local model, run a white-box attack (APGD) on the images with the status held."""
    seed: int | None
    """The random seed. The same seed gives the same result."""
    limit: int | None
    """Audit a seeded, class-stratified sample of this many images. It may be increased when a run resumes."""
    label_column: Text | None
    """The column, key or array with the true labels; a,b,c for one column of 0 and 1 for each class; or none."""
    split: Text | None
    """The split to audit, such as val or a fold's number; or all, for every row of a table. Default: the test
    split."""
    bit_depth: int | None
    """The number of significant bits in 16-bit images, such as 12."""
    processes: int | None
    """The number of attack processes. Default: one per four cores, up to 8 per GPU, and one per Ray CPU."""
    ray: Text | None
    """Distribute the images over a Ray cluster: its address, or local to start one."""
    max_time: Text | None
    """Stop cleanly after this duration, such as 90s, 15m or 2h. The same command resumes the run."""
