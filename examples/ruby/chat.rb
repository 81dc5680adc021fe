# Streams an answer, with nothing but Ruby's standard library.
#
#   ingle capi build lib
#   ruby chat.rb lib/libingle.so HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"

require "fiddle/import"
require "json"

abort "usage: ruby chat.rb LIBRARY MODEL PROMPT" unless ARGV.size == 3

module Ingle
  extend Fiddle::Importer
  dlload File.expand_path(ARGV[0])

  extern "const char *ingle_last_error()"
  extern "int ingle_model_create(void **)"
  extern "int ingle_model_load(void *, const char *)"
  extern "int ingle_model_destroy(void *)"
  extern "int ingle_chat(void *, const char *, void *, void *, void *, void **)"
  extern "int ingle_result_json(void *, const char **)"
  extern "int ingle_result_free(void *)"

  EVENT_TEXT = 0
  FLOW_CONTINUE = 0
  FLOW_CANCEL = 2

  class Error < StandardError; end

  def self.check(status)
    raise Error, ingle_last_error.to_s unless status.zero?
  end

  # Yields an output parameter, and returns the pointer that the call left in it.
  def self.output
    cell = Fiddle::Pointer.malloc(Fiddle::SIZEOF_VOIDP, Fiddle::RUBY_FREE)
    check(yield(cell))
    cell.ptr
  end

  def self.with_model(config)
    model = output { |cell| ingle_model_create(cell) }
    check(ingle_model_load(model, JSON.generate(config)))
    yield model
  ensure
    ingle_model_destroy(model) if model
  end

  # Yields each piece of the answer, and returns the reply as a Hash.
  def self.chat(model, request)
    raised = nil
    callback = bind("int callback(void *, int, void *, size_t, unsigned int)") do |_, event, text, length, _|
      yield text[0, length].force_encoding("UTF-8") if event == EVENT_TEXT
      FLOW_CONTINUE
    rescue Exception => raised # none may unwind through C, so it is raised again below
      FLOW_CANCEL
    end
    result = Fiddle::Pointer.malloc(Fiddle::SIZEOF_VOIDP, Fiddle::RUBY_FREE)
    status = ingle_chat(model, JSON.generate(request), callback, nil, nil, result)
    raise raised if raised

    check(status)
    JSON.parse(output { |cell| ingle_result_json(result.ptr, cell) }.to_s)
  ensure
    ingle_result_free(result.ptr) if result && !result.ptr.null?
  end
end

begin
  Ingle.with_model(source: ARGV[1]) do |model|
    reply = Ingle.chat(model, messages: ARGV[2], temperature: 0, max_tokens: 24) { |text| print text }
    puts "\n(#{reply["usage"]["completion_tokens"]} tokens, #{reply["finish_reason"]})"
  end
rescue Ingle::Error => error
  abort "ingle: #{error.message}"
end
