"""A few paragraphs of plain English, each of about a hundred tokens."""

PARAGRAPHS = [
    "The river rises in the hills north of the town and flows for ninety miles before it reaches the sea. "
    "For centuries it carried timber, wool and salt, and the families who worked the barges lived on them "
    "all year round. When the railway arrived, the trade collapsed within a single generation. Today the "
    "locks are kept in repair by volunteers, and the old warehouses along the quay have been turned into "
    "flats, workshops and a small museum that opens on weekends.",
    "To make a simple loaf, mix flour, water, salt and a little yeast in a large bowl, and leave the dough "
    "covered overnight. In the morning it should have doubled in size. Fold it a few times on a floured "
    "table, shape it into a ball, and let it rest while the oven heats. Bake it in a heavy pot with the lid"
    " on for half an hour, then remove the lid so that the crust can turn brown. Wait until it is cool "
    "before you cut it.",
    "A compiler reads a program written in one language and produces an equivalent program in another. It "
    "first splits the text into words, then builds a tree that shows how they fit together, and checks that"
    " every name has been declared. Most of its effort goes into improving the result: removing work that "
    "is never used, keeping values in registers, and rearranging loops so that memory is read in order. A "
    "good error message is often worth more to the user than any of these.",
    "She had not been back to the island since her grandfather died, and she was surprised by how little "
    "had changed. The same blue boat lay on the shingle, and the shop still closed for two hours at noon. "
    "At the house she found the key under the third flowerpot, where it had always been. Inside, the clock "
    "had stopped and the rooms smelled of dust and apples. She opened every window, put the kettle on, and "
    "sat down to read his letters.",
]
