"""Passages on which forgetting shows as a higher loss. They are model-written, for this check."""

_TEXT = """
A river carries most of its sediment during a few days of flood each year. Where it meets the sea, the water
slows and drops the sand first, then the silt, and a delta grows outward.

The printing press made books cheap enough for merchants and craftsmen to own. Within fifty years there were
workshops in most large European towns, and spelling began to settle into fixed forms.

To make a simple soup, soften an onion in butter, add chopped carrots and cover them with stock. Simmer for
twenty minutes, blend until smooth, and season with salt and pepper.

When a central bank raises interest rates, borrowing becomes more expensive. Households spend less and firms
delay investment, so that prices tend to rise more slowly a year or two later.

Marta missed the last train and stood on the empty platform, listening to the rain. She counted the coins in
her pocket, sighed, and began the long walk home along the canal.

The heart has four chambers. The right side pumps blood to the lungs, where it takes up oxygen, and the left
side sends it through the arteries to the rest of the body.

A prime number has exactly two divisors, one and itself. There is no largest prime: multiply any list of
them together, add one, and the result is divisible by none of them.

A hash table stores each value in a slot computed from its key. Looking a key up takes constant time on
average, provided that the table grows before too many keys collide.

The tenant shall keep the premises in good repair and shall not sublet them without the written consent of
the landlord. Either party may end this agreement by giving two months' notice.

The visitors scored twice in the first half, but the home side drew level with ten minutes left. The match
went to penalties, and the goalkeeper saved the last of them.

The Moon always shows the same face to the Earth, because it turns once on its axis in the time that it
takes to complete an orbit. Its gravity is the main cause of the tides.

Dear Sam, thank you for the lovely weekend. The children are still talking about the beach. I think I left
my blue jacket in your hall, so could you bring it when you visit in June?

Bees collect nectar and pollen from flowers, and in doing so they fertilise the plants. A colony survives
the winter by clustering around its queen and eating the honey stored in summer.

A string quartet consists of two violins, a viola and a cello. Composers have long valued it because each of
the four voices can be heard clearly, as in a conversation between friends.

Some philosophers hold that an action is right if it has the best consequences. Others reply that certain
duties, such as keeping a promise, bind us even when breaking them would do more good.

La ville se trouve au bord de la mer. Le matin, les pêcheurs vendent leur poisson sur le port, et le soir
les habitants se promènent le long de la plage.
"""
PASSAGES = tuple(" ".join(passage.split()) for passage in _TEXT.split("\n\n"))
