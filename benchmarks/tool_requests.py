"""Model-labelled requests that offer tools. Each label follows from the prompt and the tools alone."""

from benchmarks.labels import Either, Request, field, record

STRING, INTEGER, NUMBER = field("string"), field("integer"), field("number")
DATE, STRINGS = field("string", "YYYY-MM-DD"), field("array", items=STRING)
FALSE = field("boolean", default=False)


class Tool:
    """Calling it gives the label of a call."""

    def __init__(self, name, description, required, optional=None):
        function = {"name": name, "description": description, "parameters": record(required, optional)}
        self.name, self.definition = name, {"type": "function", "function": function}

    def __call__(self, **arguments):
        return self.name, arguments


def one_of(*values, **keywords):
    return field("string", enum=list(values), **keywords)


def group(category, tools, *rows):
    """A row is a prompt, and then the calls that it asks for."""
    definitions = tuple(tool.definition for tool in tools)
    return [Request(category, prompt, calls, definitions) for prompt, *calls in rows]


send = Tool("send_message", "Sends a text, exactly as given, to a user name.", {"to": STRING, "text": STRING})
note = Tool("save_note", "Saves a note, exactly as given.", {"text": STRING})
play = Tool("play_song", "Plays a song by its title, exactly as given.", {"title": STRING})
PHONE = send, note, play

search = Tool(
    "search_products",
    "Searches the shop. Give only the filters that the user asks for.",
    {"query": STRING},
    {
        "brand": STRING,
        "min_price": NUMBER,
        "max_price": NUMBER,
        "in_stock": FALSE,
        "limit": field("integer", "How many results", default=10),
    },
)
event = Tool(
    "create_event",
    "Adds an event to the calendar. Give only the details that the user states.",
    {"title": STRING, "date": DATE},
    {
        "time": field(["string", "null"], "HH:MM, 24-hour clock", default=None),
        "minutes": field("integer", "Duration", default=60),
        "room": field(["string", "null"], default=None),
        "guests": STRINGS | {"default": []},
        "private": FALSE,
    },
)
OFFICE = search, event

order = Tool(
    "place_order",
    "Orders goods.",
    {"items": field("array", items=record({"sku": STRING, "quantity": INTEGER}, {"gift_wrap": FALSE}))},
)
contact = Tool(
    "add_contact",
    "Adds a contact.",
    {"name": STRING, "address": record({"street": STRING, "city": STRING}, {"postcode": STRING})},
)
query = Tool(
    "query_table",
    "Finds the rows of a table that match all filters.",
    {
        "table": STRING,
        "filters": field("array", items=record({"column": STRING, "op": one_of("<", "=", ">"), "value": NUMBER})),
    },
)
polygon = Tool(
    "draw_polygon", "Draws through [x, y] points.", {"points": field("array", items=field("array", items=NUMBER))}
)
RECORDS = order, contact, query, polygon

light = Tool(
    "set_light",
    "Switches a light.",
    {"room": one_of("kitchen", "bedroom", "living_room"), "state": one_of("on", "off")},
)
thermostat = Tool(
    "set_thermostat", "Sets the temperature.", {"degrees": NUMBER, "unit": one_of("celsius", "fahrenheit")}
)
fan = Tool("set_fan", "Sets the fan's speed.", {"speed": one_of("off", "low", "medium", "medium_high", "high")})
timer = Tool("start_timer", "Starts a timer.", {"seconds": INTEGER})
HOME = light, thermostat, fan, timer

pay = Tool("pay_invoice", "Pays an invoice.", {"invoice": field("string", "Its number"), "amount": NUMBER})
place = Tool("show_map", "Shows a point on the map.", {"latitude": NUMBER, "longitude": NUMBER})
tolerance = Tool("set_tolerance", "Sets the solver's tolerance.", {"value": NUMBER})
job = Tool("cancel_job", "Cancels a job.", {"id": INTEGER})
FIGURES = pay, place, tolerance, job

write = Tool("write_file", "Writes a file.", {"path": STRING, "content": STRING})
replace = Tool("replace_in_file", "Replaces text in a file.", {"path": STRING, "old": STRING, "new": STRING})
read = Tool("read_file", "Reads a file.", {"path": STRING})
FILES = write, replace, read

weather = Tool("get_weather", "Tells the weather in a city now.", {"city": STRING})
forecast = Tool("get_forecast", "Tells the weather in a city for the coming days.", {"city": STRING, "days": INTEGER})
clock = Tool("get_time", "Tells the local time in a city.", {"city": STRING})
stock = Tool("get_stock_price", "Tells the price of a share.", {"ticker": STRING})
flight = Tool("get_flight_status", "Tells whether a flight is on time.", {"flight": STRING})
battery = Tool("get_battery", "Tells how full this device's battery is.", {})
LOOKUPS = weather, forecast, clock, stock, flight, battery


def message(prompt, to, text):
    return prompt.format(to=to, text=text), send(to=to, text=text)


def noted(prompt, text):
    return prompt.format(text), note(text=text)


def song(prompt, title):
    return prompt.format(title), play(title=title)


def file(path, content):
    """A fence does not show whether the last line ends with a newline."""
    prompt = f"Write the file {path} with exactly this content:\n```\n{content}\n```"
    return prompt, write(path=path, content=Either([content, content + "\n"]))


def item(sku, quantity, **more):
    return {"sku": sku, "quantity": quantity} | more


def where(column, op, value):
    return {"column": column, "op": op, "value": value}


REQUESTS = [
    *group(
        "languages",
        PHONE,
        message('Schick {to} die Nachricht "{text}".', "jonas", "Grüße aus Köln"),
        message('Envoie à {to} le message "{text}".', "camille", "J'arrive à la gare, à bientôt"),
        message('Envía a {to} el mensaje "{text}".', "lucia", "¿Vienes mañana?"),
        message('Envie para {to} a mensagem "{text}".', "tiago", "A reunião é amanhã às três"),
        message('Отправь пользователю {to} сообщение "{text}".', "oleg", "Буду через десять минут"),
        message("给 {to} 发消息：“{text}”", "wei", "我明天下午到北京"),
        message("{to} に「{text}」とメッセージを送って。", "yuki", "今日は少し遅れます"),
        message('{to} 에게 "{text}"라고 메시지를 보내 줘.', "minho", "내일 아침에 만나요"),
        message('أرسل إلى {to} الرسالة "{text}"', "omar", "سأصل بعد ساعة"),
        message('Send {to} the message "{text}".', "priya", "जन्मदिन मुबारक हो"),
        message('Send {to} the message "{text}".', "noa", "בוקר טוב"),
        message('Send {to} the message "{text}".', "sam", "We won 🎉🎉"),
        message('Text "{text}" to {to}.', "alex", "👍"),
        noted('Zapisz notatkę "{}".', "Kupić żółty ser i mąkę"),
        noted('Ulož poznámku "{}".', "Schůzka ve čtvrtek v Plzni"),
        noted('Şu notu kaydet: "{}"', "Çarşamba günü dişçiye git"),
        noted('Lưu ghi chú "{}".', "Mua cà phê sữa đá"),
        noted('Збережи нотатку "{}".', "Зустріч у Києві о п'ятій"),
        noted('Save the note "{}".', "Καλημέρα κόσμε"),
        noted('Save the note "{}".', "ซื้อข้าวและไข่"),
        noted('Save the note "{}".', "Café ☕ costs 3 € — keep at ≤ 5 °C"),
        noted('Save the note "{}".', "Trip to 🇯🇵 with 👩‍👧"),
        song("播放歌曲《{}》。", "茉莉花"),
        song("「{}」という曲をかけて。", "さくらさくら"),
        song('Включи песню "{}".', "Калинка"),
        song('Play the song "{}".', "Á Sprengisandi"),
    ),
    *group(
        "optional",
        OFFICE,
        ('Search the shop for "kettle".', search(query="kettle")),
        ('Search for "desk lamp" with a maximum price of 40.', search(query="desk lamp", max_price=40)),
        ('Search for "drill" from the brand Bosch.', search(query="drill", brand="Bosch")),
        ('Search for "tent", only what is in stock.', search(query="tent", in_stock=True)),
        ('Search for "sofa" priced from 200 to 650.', search(query="sofa", min_price=200, max_price=650)),
        ('Search for "router", in stock only, 4 results.', search(query="router", in_stock=True, limit=4)),
        ('Add "Dentist" to my calendar on 2027-03-09.', event(title="Dentist", date="2027-03-09")),
        ('Add "Standup" on 2027-02-01 at 09:15.', event(title="Standup", date="2027-02-01", time="09:15")),
        ('Add a private event "Checkup" on 2027-05-20.', event(title="Checkup", date="2027-05-20", private=True)),
        ('Add "Demo" on 2027-04-12 in the room "Atlas".', event(title="Demo", date="2027-04-12", room="Atlas")),
        (
            'Add "Review" on 3 June 2027 at 2:30 pm, lasting 45 minutes.',
            event(title="Review", date="2027-06-03", time="14:30", minutes=45),
        ),
        (
            'Add "Lunch" on 2027-07-07 with the guests Ana and Ben.',
            event(title="Lunch", date="2027-07-07", guests=["Ana", "Ben"]),
        ),
    ),
    *group(
        "reordered",
        OFFICE,
        ('Show 3 results for "mouse" with a maximum price of 25.', search(query="mouse", limit=3, max_price=25)),
        ('In stock only: search for "camera", brand Nikon.', search(query="camera", in_stock=True, brand="Nikon")),
        (
            'Search for "boots", at most 120 and at least 60 in price.',
            search(query="boots", max_price=120, min_price=60),
        ),
        ('Search for "speaker", maximum price 80, brand Sony.', search(query="speaker", max_price=80, brand="Sony")),
        ('Give me 5 results, in stock only, for "pillow".', search(query="pillow", limit=5, in_stock=True)),
        (
            'Search for "monitor": limit 2, in stock, maximum price 300, brand Dell.',
            search(query="monitor", limit=2, in_stock=True, max_price=300, brand="Dell"),
        ),
        (
            'Suche nach "Wasserkocher", 6 Treffer, höchstens 50 Euro, Marke Philips.',
            search(query="Wasserkocher", limit=6, max_price=50, brand="Philips"),
        ),
        (
            'Add "Retro" on 2027-02-19 in the room "Orion" at 16:00.',
            event(title="Retro", date="2027-02-19", room="Orion", time="16:00"),
        ),
        (
            'Add a 30-minute event "Call" on 2027-01-22 at 11:00.',
            event(title="Call", date="2027-01-22", minutes=30, time="11:00"),
        ),
        (
            'Add a private event "Interview" on 2027-03-02 with the guest Mia, at 10:30.',
            event(title="Interview", date="2027-03-02", private=True, guests=["Mia"], time="10:30"),
        ),
        (
            'With the guests Tom and Eva, in the room "Luna", for 90 minutes: add "Workshop" on 2027-09-14.',
            event(title="Workshop", date="2027-09-14", guests=["Tom", "Eva"], room="Luna", minutes=90),
        ),
        (
            'On 2027-11-05, add "Audit": private, room "Vega", 120 minutes, starting at 08:00.',
            event(title="Audit", date="2027-11-05", private=True, room="Vega", minutes=120, time="08:00"),
        ),
    ),
    *group(
        "nested",
        RECORDS,
        ("Order 2 of SKU A-100.", order(items=[item("A-100", 2)])),
        ("In one order, get 3 of SKU B-7 and 12 of SKU C-21.", order(items=[item("B-7", 3), item("C-21", 12)])),
        ("Order one of SKU T-55, gift wrapped.", order(items=[item("T-55", 1, gift_wrap=True)])),
        (
            "Place one order: SKU K1 x 4, SKU K2 x 1 (gift wrap only this one), SKU K3 x 10.",
            order(items=[item("K1", 4), item("K2", 1, gift_wrap=True), item("K3", 10)]),
        ),
        (
            "Add the contact Jane Hill, 12 Mill Lane, Leeds.",
            contact(name="Jane Hill", address={"street": "12 Mill Lane", "city": "Leeds"}),
        ),
        (
            "Add the contact Ray Cole: postcode 02134, city Boston, street 8 Elm Street.",
            contact(name="Ray Cole", address={"street": "8 Elm Street", "city": "Boston", "postcode": "02134"}),
        ),
        (
            "Neuer Kontakt: Jörg Müller, Hauptstraße 5, 80331 München.",
            contact(name="Jörg Müller", address={"street": "Hauptstraße 5", "city": "München", "postcode": "80331"}),
        ),
        (
            "添加联系人：姓名李明，城市上海，街道南京路20号。",
            contact(name="李明", address={"street": "南京路20号", "city": "上海"}),
        ),
        (
            "Find the rows of the table users where age is over 30.",
            query(table="users", filters=[where("age", ">", 30)]),
        ),
        ("In the table books, find the rows with year 1999.", query(table="books", filters=[where("year", "=", 1999)])),
        (
            "Query the table sales for total < 9.5 and quantity > 2.",
            query(table="sales", filters=[where("total", "<", 9.5), where("quantity", ">", 2)]),
        ),
        ("Query the table logs with no filters.", query(table="logs", filters=[])),
        ("Draw a polygon through (0, 0), (4, 0) and (2, 3).", polygon(points=[[0, 0], [4, 0], [2, 3]])),
        (
            "Draw a polygon through (-1, 0.5), (1, 0.5), (1, -2) and (-1, -2).",
            polygon(points=[[-1, 0.5], [1, 0.5], [1, -2], [-1, -2]]),
        ),
    ),
    *group(
        "enums",
        HOME,
        ("Turn on the kitchen light.", light(room="kitchen", state="on")),
        ("Switch off the light in the living room.", light(room="living_room", state="off")),
        ("Mach das Licht im Schlafzimmer aus.", light(room="bedroom", state="off")),
        ("打开厨房的灯。", light(room="kitchen", state="on")),
        ("Set the thermostat to 68 °F.", thermostat(degrees=68, unit="fahrenheit")),
        ("Règle le thermostat sur 19,5 °C.", thermostat(degrees=19.5, unit="celsius")),
        ("Put the fan on medium.", fan(speed="medium")),
        ("Put the fan on medium-high.", fan(speed="medium_high")),
        ("Run the fan as fast as it goes.", fan(speed="high")),
        ("Stop the fan.", fan(speed="off")),
    ),
    *group(
        "parallel",
        HOME,
        (
            "Turn off the kitchen light and the bedroom light.",
            light(room="kitchen", state="off"),
            light(room="bedroom", state="off"),
        ),
        ("Set the fan to low and start a 90-second timer.", fan(speed="low"), timer(seconds=90)),
        ("Start two timers, of 30 seconds and of 45 seconds.", timer(seconds=30), timer(seconds=45)),
        (
            "Set the thermostat to 21 Celsius, turn the fan off, and turn on the bedroom light.",
            thermostat(degrees=21, unit="celsius"),
            fan(speed="off"),
            light(room="bedroom", state="on"),
        ),
    ),
    *group(
        "numbers",
        FIGURES,
        ("Pay 49.99 on invoice 7731.", pay(invoice="7731", amount=49.99)),
        ("Pay 1,250,000 on invoice 00042.", pay(invoice="00042", amount=1_250_000)),
        ("Pay three hundred and five on invoice R-18.", pay(invoice="R-18", amount=305)),
        ("Zahle 1.234,50 Euro auf die Rechnung 9005.", pay(invoice="9005", amount=1234.5)),
        ("Show latitude -33.8688, longitude 151.2093.", place(latitude=-33.8688, longitude=151.2093)),
        ("Show longitude -78.5, latitude 0 on the map.", place(latitude=0, longitude=-78.5)),
        ("Set the tolerance to 1e-8.", tolerance(value=1e-8)),
        ("Set the tolerance to 0.00025.", tolerance(value=0.00025)),
        ("Cancel job 9007199254740993.", job(id=9007199254740993)),
        ("Cancel job 0.", job(id=0)),
    ),
    *group(
        "files",
        FILES,
        file("hello.py", 'print("Hello, world!")'),
        file("todo.txt", "buy milk\ncall the bank\n\nwater the plants"),
        file("add.py", 'def add(a, b):\n    """Adds two numbers."""\n    return a + b'),
        file("config.json", '{"name": "demo", "ports": [80, 443], "debug": false}'),
        file("paths.ini", "root=C:\\Users\\new\\temp"),
        file("date.py", 'DATE = re.compile(r"\\d{4}-\\d{2}\\.\\w+")'),
        file("main.c", 'int main(void) {\n    printf("done\\n");\n}'),
        file("Makefile", "all:\n\tcc -o app main.c"),
        file("run.sh", "echo \"it's $HOME\" | sed 's/\\//-/g'"),
        file("link.html", '<a href="/docs?a=1&b=2">Docs</a>'),
        file("sum.tex", "\\begin{equation}\n\\frac{a}{b} \\times \\beta\n\\end{equation}"),
        file("words.csv", 'de,"Tschüß"\nja,"さようなら"\nemoji,"👋"'),
        file("end.txt", "A call ends with </tool_call> and nothing else."),
        file("tags.py", 'OPEN = "<tool_call>"\nCLOSE = "</tool_call>"'),
        file("think.md", "Reasoning goes between <think> and </think>."),
        file("turns.txt", "ChatML ends a turn with <|im_end|> and a newline."),
        (
            'In app.py, replace `mode = "dev"` with `mode = "prod"`.',
            replace(path="app.py", old='mode = "dev"', new='mode = "prod"'),
        ),
        ("Read the file `D:\\notes\\report 1.txt`.", read(path="D:\\notes\\report 1.txt")),
    ),
    *group(
        "parallel",
        LOOKUPS,
        ("What is the weather now in Oslo and in Lima?", weather(city="Oslo"), weather(city="Lima")),
        ("Get the share prices of AAPL, MSFT and IBM.", *(stock(ticker=one) for one in ("AAPL", "MSFT", "IBM"))),
        ("Tell me the local time and the current weather in Cairo.", clock(city="Cairo"), weather(city="Cairo")),
        ("Are the flights LH400 and BA117 on time?", flight(flight="LH400"), flight(flight="BA117")),
        ("Check my battery, and the price of NVDA.", battery(), stock(ticker="NVDA")),
        ("¿Qué hora es en Madrid y en Quito?", clock(city="Madrid"), clock(city="Quito")),
    ),
    *group(
        "choice",
        LOOKUPS,
        ("Is it raining in Dublin right now?", weather(city="Dublin")),
        ("What will the weather be in Nairobi over the next 4 days?", forecast(city="Nairobi", days=4)),
        ("What time is it in Seoul?", clock(city="Seoul")),
        ("What is TSLA trading at?", stock(ticker="TSLA")),
        ("Has AF1234 been delayed?", flight(flight="AF1234")),
        ("How much charge do I have left?", battery()),
        ("I know the weather in Perth already. I only need the local time there.", clock(city="Perth")),
        ("Wie warm ist es gerade in Hamburg?", weather(city="Hamburg")),
        ("Quel temps fera-t-il à Toulouse les 3 prochains jours ?", forecast(city="Toulouse", days=3)),
        ("JL61 便は定刻どおりですか？", flight(flight="JL61")),
    ),
    *group(
        "no tool",
        LOOKUPS,
        ("Hello!",),
        ("Thanks, that is all for today.",),
        ("What is the capital of Italy?",),
        ("What is 12 plus 30?",),
        ("Write a two-line poem about rain.",),
        ("In one sentence, what is a stock ticker?",),
        ("How many minutes are there in an hour?",),
        ('Translate "good weather" into Spanish.',),
        ("Do not look anything up. Just wish me a good flight.",),
        ("Was ist das Gegenteil von kalt?",),
        ("用一句话介绍熊猫。",),
        ("Explain in two sentences why batteries wear out.",),
    ),
]
