"""Mock implementations of the vendors' HTTP APIs. Each maps a recorded request to the content of the response."""

import base64

from support.mock_server import predict_multi_label, rank_classes

REKOGNITION_MODEL_ARN = "arn:aws:rekognition:eu-west-1:123456789012:project/pets/version/one/1"
CUSTOM_VISION_ITERATION_PATH = "/customvision/v3.1/prediction/project/classify/iterations/one"


def mock_google(request, model=predict_multi_label):
    def build_annotation(payload):
        name_score_pairs = model(base64.b64decode(payload["image"]["content"]))[: payload["features"][0]["maxResults"]]
        labels = [
            {"mid": f"/m/{name}", "description": name, "score": score, "topicality": 1}
            for name, score in name_score_pairs
        ]
        return {"labelAnnotations": labels} if labels else {}

    return {"responses": [build_annotation(payload) for payload in request.parse_json()["requests"]]}


def mock_rekognition(request):
    payload, is_custom_labels_request = request.parse_json(), request.headers["X-Amz-Target"].endswith("CustomLabels")
    encoded_image = base64.b64decode(payload["Image"]["Bytes"])
    name_score_pairs = (
        rank_classes(encoded_image)
        if is_custom_labels_request
        else predict_multi_label(encoded_image, payload["MinConfidence"] / 100)
    )
    return {
        "CustomLabels" if is_custom_labels_request else "Labels": [
            {"Name": name, "Confidence": 100 * probability} for name, probability in name_score_pairs
        ]
    }


def mock_custom_vision(request):
    return {
        "predictions": [
            {"tagName": name, "probability": probability}
            for name, probability in rank_classes(request.parse_form()["imageData"])
        ]
    }


def mock_image_analysis(request):
    tags = [{"name": name, "confidence": score} for name, score in predict_multi_label(request.body)]
    return {"modelVersion": "2023-10-01", "metadata": {"width": 1, "height": 1}, "tagsResult": {"values": tags}}


def mock_hugging_face(request):
    encoded_image, top_k = request.body, 5
    if request.headers["Content-Type"] == "application/json":
        encoded_image, top_k = (
            base64.b64decode(request.parse_json()["inputs"]),
            request.parse_json()["parameters"]["top_k"],
        )
    return [{"label": name, "score": score} for name, score in rank_classes(encoded_image)[:top_k]]


def mock_torchserve(request):
    return dict(rank_classes(request.body)[:5])
