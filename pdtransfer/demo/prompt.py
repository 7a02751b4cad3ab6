"""The demo's default prompt: long enough for several chunks, with the answer near its start."""

_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_WEATHER = ("clear", "foggy", "windy", "rainy", "calm")

DEFAULT_PROMPT = (
    "This is the log of the Gull Rock lighthouse, which is kept by Marta Lindqvist.\n"
    + "".join(
        f"On {_DAYS[day % 7]}, March {day + 1}, the night was {_WEATHER[day % 5]}, and "
        f"{3 + day * 7 % 11} ships passed the rock.\n"
        for day in range(26)
    )
    + "Who keeps the lighthouse, and what is written in the log?"
)
