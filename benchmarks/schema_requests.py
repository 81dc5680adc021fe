"""Model-labelled extractions into a schema.

In the category "schema" the prompt says all that is needed. In "described" only the properties' descriptions give the
units, the formats or the meaning of the keys.
"""

from benchmarks.labels import Request, field, record

STRING, INTEGER, NUMBER, BOOLEAN = map(field, ("string", "integer", "number", "boolean"))


def group(category, instruction, schema, *rows):
    """A row is a text, and then its values in the order of the properties. `...` is a property left out."""

    def label(values):
        return {name: value for name, value in zip(schema["properties"], values, strict=True) if value is not ...}

    return [Request(category, f"{instruction}\n\n{text}", label(values), schema=schema) for text, *values in rows]


def line(name, quantity):
    return {"name": name, "quantity": quantity}


REQUESTS = [
    *group(
        "schema",
        'Give the person as JSON with "name", "age" (a number) and "city", spelled as in the text.',
        record({"name": STRING, "age": INTEGER, "city": STRING}),
        ("Laura Finch, 34, lives in Bristol.", "Laura Finch", 34, "Bristol"),
        ("Denver is home to Carl Webb, who is sixty-two.", "Carl Webb", 62, "Denver"),
        ("Hélène Côté a 29 ans et habite à Besançon.", "Hélène Côté", 29, "Besançon"),
        ("王芳今年41岁，住在成都。", "王芳", 41, "成都"),
    ),
    *group(
        "schema",
        'Give JSON with "sentiment" ("positive" or "negative") and "wants_refund" (true or false) for this review.',
        record({"sentiment": field("string", enum=["positive", "negative"]), "wants_refund": BOOLEAN}),
        ("Works perfectly, I love it.", "positive", False),
        ("It broke on the first day. I want my money back.", "negative", True),
        ("Ugly and loud, but I will keep it. No refund needed.", "negative", False),
        ("Pésima calidad. Exijo un reembolso.", "negative", True),
    ),
    *group(
        "schema",
        'Give JSON with "items", a list of objects with "name" (as in the text) and "quantity" (a number).',
        record({"items": field("array", items=record({"name": STRING, "quantity": INTEGER}))}),
        ("6 x egg", [line("egg", 6)]),
        ("2 x bread, 1 x butter, 12 x apple", [line("bread", 2), line("butter", 1), line("apple", 12)]),
        ("screw: 250\nwasher: 40", [line("screw", 250), line("washer", 40)]),
        ("молоко: 2\nхлеб: 3", [line("молоко", 2), line("хлеб", 3)]),
    ),
    *group(
        "schema",
        'Give JSON with "host", and with "port" (a number) and "user" only if the text states them.',
        record({"host": STRING}, {"port": INTEGER, "user": STRING}),
        ("Connect to db.example.org.", "db.example.org", ..., ...),
        ("The cache is at cache.example.org on port 6379.", "cache.example.org", 6379, ...),
        ("Log in as deploy, on port 2222 of build.example.org.", "build.example.org", 2222, "deploy"),
        ("The user backup has an account on files.example.org.", "files.example.org", ..., "backup"),
    ),
    *group(
        "schema",
        'Give the log line as JSON with "level", "seconds" (a number) and "message" (exactly what follows the bar).',
        record({"level": field("string", enum=["INFO", "WARN", "ERROR"]), "seconds": NUMBER, "message": STRING}),
        ("INFO 0.25s | server started", "INFO", 0.25, "server started"),
        ('ERROR 12s | unknown key "colour" in settings', "ERROR", 12, 'unknown key "colour" in settings'),
        ("WARN 3.5s | cannot open C:\\temp\\new.log", "WARN", 3.5, "cannot open C:\\temp\\new.log"),
        ("INFO 140.02s | déploiement terminé ✅", "INFO", 140.02, "déploiement terminé ✅"),
    ),
    *group(
        "described",
        "Extract the product as JSON.",
        record({"sku": field("string", "The product's code"), "price": field("integer", "The price in cents")}),
        ("The mug M-20 costs $7.50.", "M-20", 750),
        ("For $12 you get the cap C-4.", "C-4", 1200),
        ("Pencil P-1: 85 cents.", "P-1", 85),
        ("The chair S-300 is on sale at $149.99.", "S-300", 14999),
    ),
    *group(
        "described",
        "Extract the appointment as JSON.",
        record(
            {
                "day": field("string", "The date as DD.MM.YYYY"),
                "start": field("string", "The time as HH:MM on a 24-hour clock"),
                "length": field("integer", "The duration in minutes"),
            }
        ),
        ("We meet on 14 March 2027 at 3 pm for two hours.", "14.03.2027", "15:00", 120),
        ("The call is on 2027-06-21 at 09:30 and takes 20 minutes.", "21.06.2027", "09:30", 20),
        ("Half an hour is booked for December 25, 2027, at 11:15 am.", "25.12.2027", "11:15", 30),
        ("Der Termin ist am 30. Mai 2027 um 18 Uhr und dauert eine Stunde.", "30.05.2027", "18:00", 60),
    ),
    *group(
        "described",
        "Extract the employee as JSON.",
        record(
            {
                "f1": field("string", "The family name only"),
                "f2": field("string", "The given name only"),
                "f3": field("integer", "The year of joining"),
            }
        ),
        ("Nora Blake, born in 1990, joined in 2018.", "Blake", "Nora", 2018),
        ("In 2021 we hired Peter Lund, who was then 45.", "Lund", "Peter", 2021),
        ("Inés Muñoz has desk 310 and has been with us since 2009.", "Muñoz", "Inés", 2009),
        ("David Okafor joined in 2015 and was promoted in 2020.", "Okafor", "David", 2015),
    ),
    *group(
        "described",
        "Extract the trip as JSON.",
        record(
            {
                "src": field("string", "The country of departure, as a two-letter ISO code in capitals"),
                "dst": field("string", "The country of arrival, as a two-letter ISO code in capitals"),
                "pax": field("integer", "How many people travel, children included"),
            }
        ),
        ("Three people fly from France to Japan.", "FR", "JP", 3),
        ("Two adults and two children go from Germany to Italy.", "DE", "IT", 4),
        ("I am travelling alone to Brazil from Canada.", "CA", "BR", 1),
        ("A group of 15 leaves Spain for India on 2 May.", "ES", "IN", 15),
    ),
    *group(
        "described",
        "Classify the ticket as JSON.",
        record(
            {
                "queue": field("string", "A for billing, B for login, C for shipping", enum=["A", "B", "C"]),
                "ref": field("string", "The digits of the customer number, without its prefix"),
            }
        ),
        ("Customer CU-4410, ticket 12: I was charged twice.", "A", "4410"),
        ("Ticket 77: my password is not accepted. I am customer CU-0093.", "B", "0093"),
        ("Customer CU-582: my parcel has not arrived after 10 days.", "C", "582"),
        ("I cannot sign in to my account. Customer number CU-71006.", "B", "71006"),
    ),
]
