from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from weather import INSTRUCTIONS, KEY, MODEL, QUESTION, URL, get_weather, report


def models(streamed):
    common = {"model": MODEL, "api_key": KEY, "max_retries": 0, "streaming": streamed}
    openai = common | {"base_url": f"{URL}/v1", "stream_usage": True}
    return {
        "chat": ChatOpenAI(**openai),
        "responses": ChatOpenAI(**openai, use_responses_api=True, reasoning={"summary": "auto"}),
        "messages": ChatAnthropic(**common, base_url=URL),
    }


if __name__ == "__main__":
    for streamed in (False, True):
        for api, model in models(streamed).items():
            agent = create_agent(model, [get_weather], system_prompt=INSTRUCTIONS)
            _, call, _, answer = agent.invoke({"messages": [("user", QUESTION)]})["messages"]
            thoughts = [block for block in call.content_blocks if block["type"] == "reasoning"]
            report(
                api,
                streamed,
                answer=answer.text,
                thought="".join(block.get("reasoning", "") for block in thoughts),
                output_tokens=sum(one.usage_metadata["output_tokens"] for one in (call, answer)),
            )
