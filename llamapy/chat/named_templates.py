"""Templates for models whose files have none."""

from ..errors import Error

# What run.c writes in its chat mode.
LLAMA_2 = """
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- for message in messages[1 if messages[0].role == 'system' else 0:] %}
    {%- if message.role == 'user' %}
        {{- bos_token + '[INST] ' }}
        {{- '<<SYS>>\\n' + system + '\\n<</SYS>>\\n\\n' if system and loop.first }}
        {{- message.content + ' [/INST]' }}
    {%- elif message.role == 'assistant' %}
        {{- ' ' + message.content + eos_token }}
    {%- else %}
        {{- raise_exception('only the first message may be from another than user or assistant') }}
    {%- endif %}
{%- endfor %}"""

CHATML = """
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt }}"""

LLAMA_3 = """
{{- bos_token }}
{%- for message in messages %}
    {{- '<|start_header_id|>' + message.role + '<|end_header_id|>\\n\\n' }}
    {{- message.content | trim + '<|eot_id|>' }}
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>\\n\\n' if add_generation_prompt }}"""

NAMED = {"chatml": CHATML, "llama2": LLAMA_2, "llama3": LLAMA_3}


def template_text(text_or_name: object) -> str:
    if isinstance(text_or_name, str):
        if "{{" in text_or_name or "{%" in text_or_name:
            return text_or_name
        if text_or_name.lower() in NAMED:
            return NAMED[text_or_name.lower()]
    raise Error(f"the chat template {text_or_name!r:.60} is neither Jinja nor one of {', '.join(NAMED)}")
