"""Pictures on the pages: thumbnails, and a model that can see them."""

import io

from pictures import mark, picture, zipped
from PIL import Image
from visiting import Tab, begin

from tuneloft.data.images.store import image_id
from tuneloft.models.catalog import SMALLEST, SMALLEST_THAT_SEES
from tuneloft.server.pages.images import pictured

CAT, DOG = picture(1, 600, 300), picture(2)


def test_a_zip_of_pictures_shows_thumbnails_and_needs_a_model_that_sees(scripted_studio):
    client = scripted_studio.client
    data = begin(scripted_studio, "pets.zip", zipped({"cat/1.png": CAT, "dog/1.png": DOG}))
    wanted = [f"/api/images/{image_id(one)}" for one in (CAT, DOG)]

    assert data.all("//*[@id='first-rows']//img/@src") == data.all("//*[@id='preview']//img/@src") == wanted
    browsed = Tab.at(client, data.all("//a[text()='Browse them all']/@href")[0])
    assert browsed.all("//table//img/@src") == wanted
    assert Image.open(io.BytesIO(client.get(wanted[0]).content)).size == (256, 128)
    assert client.get(f"/api/images/{'0' * 32}").status_code == 404

    address = data.path.replace("/data", "/model")
    assert Tab.at(client, address).all("//input[@name='model'][@checked]/@value") == [SMALLEST_THAT_SEES.id]
    refused = Tab(client, client.post(address, data={"model": SMALLEST.id}, follow_redirects=True))
    assert refused.path == address
    assert "cannot see. Choose one that can, such as SmolVLM 256M" in refused.text("//*[@id='model-problem']")


def test_text_beside_a_thumbnail_stays_text_and_is_never_cut_inside_a_mark():
    shown = pictured(f"<b>{mark(CAT)}<script>alert(1)</script>{mark(DOG)}", "/root", 11)

    assert shown.startswith(f'&lt;b&gt;<a class="thumbnail" href="/root/api/images/{image_id(CAT)}?')
    assert shown.endswith("</a>&lt;script&gt;…")
