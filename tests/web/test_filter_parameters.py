import json

from fastapi.testclient import TestClient
from synthetic_images import encode_image, make_test_image

from imgindex.web import create_app


def test_searches_take_filters_and_a_public_server_refuses_gps(index):
    index.add_images((f"t{seed % 3}/{seed}", make_test_image(seed), {"price": seed}) for seed in range(9))

    def search(public=False, **parameters):
        client = TestClient(
            create_app(index, public=public, hosts=["testserver"], token=None if public else "x" * 32),
            headers={"Authorization": "Bearer " + "x" * 32},
        )
        return client.post("/api/matches", params=parameters, content=encode_image(make_test_image(0)))

    matches = search(under=["t0", "t1"], where=json.dumps({"price": {"$lt": 4}}), offset=1).json()
    assert sorted(match["key"] for match in matches) == ["t0/3", "t1/1"]
    assert search(near="1,2,3").json() == [] and search(near="1,x").status_code == 400
    assert search(public=True, where='{"price": 1}').status_code == 200
    for parameters in ({"near": "1,2,3"}, {"where": '{"$or": [{"file.l\\u0061titude": {"$gt": 0}}]}'}):
        assert search(public=True, **parameters).status_code == 400
