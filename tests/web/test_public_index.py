import pytest
from fastapi.testclient import TestClient
from PIL import ExifTags, Image
from synthetic_images import encode_image, make_test_image

from imgindex.web import create_app

TOKEN = "0123456789abcdef" * 2


@pytest.mark.parametrize("options", [{"public": True}, {"token": TOKEN}])
def test_only_a_public_application_omits_gps(index, options):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "N", 2: (43.0, 30.0, 0.0), 3: "E", 4: (11.0, 0.0, 0.0)})
    data = encode_image(make_test_image(0), "JPEG", exif=exif)
    index.add_images([("a", data), ("b", data)])
    client = TestClient(
        create_app(index, **options), "http://localhost", headers={"Authorization": f"Bearer {TOKEN}"}
    )
    responses = [client.get(f"/api/{path}") for path in ("images/YQ", "branch", "duplicates")]
    for response in [*responses, client.post("/api/matches", content=data)]:
        assert '"format":"jpeg"' in response.text
        assert ('"latitude":43.5' in response.text) == ("longitude" in response.text) == ("token" in options)
